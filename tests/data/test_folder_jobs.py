"""`oddsmith batch --ray` over folders, on a real, local Ray. test_cluster.py has it on several nodes."""

import io
import json
import shutil

import mock_s3
import pyarrow as pa
import pyarrow.parquet
import pytest
from helpers import cli
from jobs import ERROR, read_everywhere, run_job

from oddsmith import EngineArgs, InvalidRequestError, ModelLoadError, verify
from oddsmith.data import read_provenance
from oddsmith.data.folder_job import FolderJob, _PartWriter
from oddsmith.data.input_folder import InputFolder, read_parts
from oddsmith.data.location import locate
from oddsmith.data.output_folder import OutputFolder
from oddsmith.data.recipe import Recipe
from oddsmith.data.table_rows import TableRows

SAMPLING = {"max_tokens": 4, "logprobs": 2}


def write(path, **columns):
    path.parent.mkdir(parents=True, exist_ok=True)
    pyarrow.parquet.write_table(pa.table(columns), path, row_group_size=20)


def run(model, source, target, task="generate", sampling=SAMPLING, overwrite=False, seed=None):
    notes = []
    args, recipe = EngineArgs(model, seed=seed), Recipe(task, sampling)
    FolderJob(str(source), str(target), args, recipe, 1, notes.append).run(overwrite)
    return "\n".join(notes)


def test_a_stopped_job_resumes_and_gives_a_file_jobs_rows(ray, tiny, tmp_path):
    source, target, model = tmp_path / "in", tmp_path / "out", shutil.copytree(tiny, tmp_path / "model")
    texts = ["cat " * (number % 7) for number in range(1, 101)]
    write(source / "lang=de/a b é.parquet", Text=texts[:70], n=pa.array(range(70), pa.int8()))
    write(source / "lang=en/b.PARQUET", Text=texts[70:], n=range(70, 100), seed=["007"] * 30)
    write(source / "lang=en/empty.parquet", Text=pa.array([], pa.string()))
    write(source / "_temporary/c.parquet", Text=["Not a row"])
    (source / "README.md").write_text("Nor this")
    publish = OutputFolder.publish

    def publish_two(self, draft):
        publish(self, draft)
        if len(list(target.glob("*.parquet"))) == 2:
            raise KeyboardInterrupt

    with pytest.MonkeyPatch.context() as patch, pytest.raises(KeyboardInterrupt):  # noqa: PT012
        patch.setattr(OutputFolder, "publish", publish_two)
        run(model, source, target)
    kept, torn = sorted(target.glob("*.parquet"))
    written, rows_kept = kept.stat().st_mtime_ns, len(pyarrow.parquet.read_table(kept))
    torn.write_bytes(torn.read_bytes()[:100])

    with pytest.raises(InvalidRequestError, match="had sampling = "):
        run(model, source, target, sampling={"max_tokens": 5})
    config = (model / "config.json").read_text()
    (model / "config.json").write_text(json.dumps(json.loads(config) | {"rms_norm_eps": 0.5}))
    with pytest.raises(ModelLoadError, match=r"differs between the finished parts, with oddsmith-.*, and the node"):
        run(model, source, target)
    (model / "config.json").write_text(config)
    notes = run(model, source, target)
    assert f"Resuming after {rows_kept} of 100 rows" in notes
    assert "86 good, 14 failed" in notes
    assert kept.stat().st_mtime_ns == written

    whole = {"text": texts, "n": range(100), "seed": [None] * 70 + ["007"] * 30, "lang": ["de"] * 70 + ["en"] * 30}
    write(tmp_path / "whole.parquet", **whole)
    seed = read_provenance(target)["engine"]["seed"]
    expected = run_job(model, tmp_path / "whole.parquet", sampling=SAMPLING, engine={"seed": seed})
    rows = read_everywhere(target)
    assert [row | {ERROR: bool(row[ERROR])} for row in rows] == [row | {ERROR: bool(row[ERROR])} for row in expected]
    assert rows[76][ERROR].startswith("Row 7 of lang=en/b.PARQUET: InvalidRequestError: The prompt is empty")
    checked = verify(model, target).exact
    assert (checked.rows, checked.differing_rows) == (86, 0)
    assert {path.name for path in target.glob("_*")} == {"_job.json", "_SUCCESS"}
    with pytest.raises(InvalidRequestError, match="holds a finished job"):
        run(model, source, target)


def test_words_from_a_bucket_to_a_bucket_over_an_earlier_job(ray, tiny, tmp_path):
    write(tmp_path / "in.parquet", text=[f"The cat sat {number}" for number in range(40)])
    with mock_s3.serving() as (objects, url):
        objects["in/rows.parquet"] = (tmp_path / "in.parquet").read_bytes()
        objects |= dict.fromkeys(["out/_job.json", "out/_SUCCESS", "out/part-000000000099.parquet"], b"")
        notes = run(tiny, url("in"), url("out"), "surprisal", {}, overwrite=True)
        with pytest.raises(InvalidRequestError, match=r"^There is no file or folder s3://bucket/absent\.$"):
            run(tiny, url("absent"), url("out"))
    assert "Wrote 40 rows to s3://bucket/out:" in notes
    assert not any(mock_s3.SECRET.encode() in content for content in objects.values())
    parts = [pyarrow.parquet.read_table(io.BytesIO(objects[key])) for key in sorted(objects) if "out/part" in key]
    assert pa.concat_tables(parts).to_pylist() == run_job(
        tiny, tmp_path / "in.parquet", "surprisal", target=tmp_path / "o.pq"
    )


def test_a_node_names_itself_where_it_lacks_a_rows_adapter_or_the_output(tiny, tmp_path):
    write(tmp_path / "in/a.parquet", prompt=["A"], model=["/absent/adapter"])
    source = InputFolder(locate(str(tmp_path / "in")))
    (part,) = read_parts(source.files[0], source.schema, 32, [])
    rows = TableRows(Recipe("generate", SAMPLING), {"prompt": pa.string(), "model": pa.string()})
    config = rows.config(EngineArgs(tiny, enable_lora=True), seed=0, actors=1)
    writer = _PartWriter(rows, locate(str(tmp_path / "drafts")), "the node far", config=config, neighbours=1)
    with pytest.raises(InvalidRequestError, match=r"on the node far: .* a folder that all nodes share"):
        list(writer(part))
    (tmp_path / "drafts").mkdir()
    (finished,) = writer(part)
    assert "On the node far: '/absent/adapter' is not a folder" in finished.errors[0]


@pytest.mark.parametrize(
    ("source", "target", "message"),
    [
        ("absent", "out", "There is no file or folder absent"),
        ("notes", "out", "notes has no files that end in .parquet"),
        ("damaged", "out", r"Could not read damaged as Parquet.*b\.parquet"),
        ("mixed", "out", "Could not join the columns of the files in mixed.*prompt"),
        ("unnamed", "out", "has none of the columns prompt.*It has words"),
        ("empty", "out", "empty has no rows"),
        ("good", "good/out", "overlaps the input"),
        ("good/a.parquet", "good", "overlaps the input"),
        ("good", "out.csv", "writes a folder of Parquet"),
        ("good", "notes", "notes holds mine, which is not a job's"),
        ("good", "notes/mine", "is a file"),
        ("good", "notes/mine/out", "Could not write notes/mine/out"),
        ("unknown://user:key@place/in", "out", "Could not open unknown://place/in"),
    ],
)
def test_bad_folders_are_refused_before_ray_starts(source, target, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("oddsmith.data.folder_job.start_quietly", pytest.fail)
    for folder in ("good", "damaged", "mixed"):
        write(tmp_path / folder / "a.parquet", prompt=["A"])
    write(tmp_path / "mixed/b.parquet", prompt=[1])
    write(tmp_path / "unnamed/a.parquet", words=["A"])
    write(tmp_path / "empty/a.parquet", prompt=[])
    (tmp_path / "damaged/b.parquet").write_text("Not Parquet")
    (tmp_path / "notes").mkdir()
    (tmp_path / "notes/mine").write_text("Keep this")
    with pytest.raises(InvalidRequestError, match=message):
        run("any", source, target, overwrite=True)
    assert (tmp_path / "notes/mine").read_text() == "Keep this"


def test_a_folder_needs_ray(tmp_path):
    assert "needs --ray" in cli("batch", "any", tmp_path, tmp_path / "out.parquet", status=1)
