import codecs
import csv
import gzip
import io
import random
import re
import subprocess
import sys
import tracemalloc

import pytest
from jobs import ERROR, run_job

from oddsmith import InvalidRequestError
from oddsmith.base.files import read_lines, read_text
from oddsmith.data.readers import Reader, format_of

CLEAN = 'id,prompt\n007,"The cat, é"\n8,"Two\nlines"\n'


@pytest.fixture
def save(tmp_path):
    def save(data, name="a.csv"):
        (tmp_path / name).write_bytes(data.encode() if isinstance(data, str) else data)
        return tmp_path / name

    return save


def reader_of(path, wanted=("prompt", "text")):
    return Reader(path, format_of(path), list(wanted))


def rows_of(path, wanted=("prompt", "text")):
    records = list(reader_of(path, wanted))
    assert not any(record.fault for record in records)
    return [list(record.cells.values()) for record in records]


@pytest.mark.parametrize(
    "data",
    [
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("cp1252"),
        CLEAN.replace("\n", "\r\n").encode("utf-16"),
        b"My prompts\n\n" + CLEAN.replace("prompt", " PROMPT").encode() + b"\n,\n",
        'sep=;\nid;prompt;\n007;The cat, é;\n\n8;"Two\nlines";'.encode(),
        'id, prompt\n007, "The cat, é"\n8, "Two\nlines"'.encode(),
        'id\tprompt\n007\tThe cat, é\n8\t"Two\nlines"'.encode(),
    ],
)
def test_csv_as_people_save_it(tiny, tmp_path, data):
    (tmp_path / "clean.csv").write_text(CLEAN)
    (tmp_path / "saved.csv").write_bytes(data)
    expected = run_job(tiny, tmp_path / "clean.csv")
    assert [(row["id"], row["prompt"], row[ERROR]) for row in expected] == [
        ("007", "The cat, é", ""),
        ("8", "Two\nlines", ""),
    ]
    assert run_job(tiny, tmp_path / "saved.csv") == expected


@pytest.mark.parametrize(
    ("name", "data", "message"),
    [
        ("a.csv", CLEAN.encode() + "9,é".encode("cp1252"), r"not UTF-8 \(see line 5\)"),
        ("a.csv", CLEAN.encode("utf-16-le"), "unmarked UTF-16"),
        ("a.csv", b"id,question\n1,Why", "no header with one of the columns prompt"),
        ("a.csv", b'prompt\nA\n"B\nC', "line 3 .* unclosed quote"),
        ("a.csv", b"prompt,prompt\nA,B", "two columns named"),
        ("a.json", b'[{"prompt": "A"}]', "one JSON document"),
        ("a.jsonl", b'{"question": "A"}', "It has question; choose one with --column"),
        ("a.parquet", b"PAR1", "as Parquet"),
        ("a.txt", b"\n\n", "no rows"),
        ("a.xlsx", b"", "does not tell its format"),
    ],
)
def test_unreadable_files_leave_nothing_behind(tiny, tmp_path, name, data, message):
    (tmp_path / name).write_bytes(data)
    with pytest.raises(InvalidRequestError, match=message):
        run_job(tiny, tmp_path / name)
    assert list(tmp_path.iterdir()) == [tmp_path / name]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"])
@pytest.mark.parametrize("text", ["", "\nA", "😀\n", "a" + "😀" * 40_000], ids=["empty", "blank", "emoji", "long"])
def test_a_mark_tells_the_encoding(save, encoding, text):
    assert read_text(save(f"\ufeff{text}".encode(encoding))) == text


@pytest.mark.parametrize(
    "text", ["é", "CafÃ© crÃ¨me", "don\u2019t", "2\u00d7)", "\x1b$B b \x1b(B", "~{<:~}", "+/v8", "# coding: koi8-r é"]
)
def test_odd_utf8_is_utf8(save, caplog, text):
    assert read_text(save(text)) == text
    assert not caplog.messages


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252"])
@pytest.mark.parametrize("ascii_characters", [2**16 - 2, 2**16 - 1, 3_000_000])
def test_the_first_character_beyond_ascii_may_come_late(save, encoding, ascii_characters):
    text = "x" * ascii_characters + "€ naïve"
    assert read_text(save(text.encode(encoding))) == text


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (gzip.compress(b"text", mtime=0), "binary"),
        (b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR", "binary"),
        (b"a\n\x81\x8d", r"not UTF-8 \(see line 2\)"),
        (b"\xe9\n\x81", r"not WINDOWS-1252 \(see line 2\)"),
        (codecs.BOM_UTF8 + b"caf\xe9", r"not UTF-8 \(see line 1\)"),
        ("ab".encode("utf-16")[:-1], "UTF-16"),
        (b"abc\n" + "d".encode("utf-16"), "UTF-16"),
    ],
)
def test_no_byte_is_replaced(save, caplog, data, message):
    with pytest.raises(InvalidRequestError, match=message):
        read_text(save(data))
    assert not caplog.messages


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16", "cp1252"])
def test_a_pipe_is_read_as_a_file_is(encoding):
    script = "from oddsmith.base.files import read_text; print(ascii(read_text(None)))"
    printed = subprocess.check_output([sys.executable, "-c", script], input="a\r\nCafé\r".encode(encoding))
    assert printed.decode().strip() == ascii("a\nCafé\n")


def test_another_encoding_is_named_once(save, caplog):
    path = save("id;text\r\n1;Thé glacé\r\n".encode("cp1252"))
    assert rows_of(path) == rows_of(path) == [["1", "Thé glacé"]]
    (message,) = caplog.messages
    assert f"{path} was read as WINDOWS-1252" in message


def test_memory_does_not_grow_with_the_file(save):
    table, line = save("id\ttext\r" + f"1\t{'é' * 500}\r" * 8000, "a.tsv"), save("é" * 4_000_000, "a.txt")
    read_text(save("é"))  # Its imports are not counted.
    tracemalloc.start()
    assert sum(1 for _ in reader_of(table)) == 8000
    assert sum(map(len, read_lines(line, longest=1000))) == 4_000_000
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2_000_000


@pytest.mark.parametrize(
    ("name", "data", "rows"),
    [
        ("a.csv", 'id,text,"Weight\n(kg)"\n1,Cat,4\n', [["1", "Cat", "4"]]),
        ("a.csv", '"Weight\n(kg)";text\n4;Cat\n', [["4", "Cat"]]),
        ("a.csv", 'text\nRed, green; blue|grey\tblack\n"A, b"\n', [["Red, green; blue|grey\tblack"], ["A, b"]]),
        ("a.csv", "sep=;\ntext\nA\n", [["A"]]),
        ("a.csv", "id|text\n1| A\n", [["1", " A"]]),
        ("a.csv", "type,text\ntext,A\n", [["text", "A"]]),
        ("a.csv", f"id,text\n1,{'x' * 200_000}\n", [["1", "x" * 200_000]]),
        ("a.tsv", '"id"\t"text"\n1\t"A\nb\tc"\n', [["1", "A\nb\tc"]]),
        ("a.tsv", 'id\ttext\n1\t"Say ""hi"""\n2\tA 5" nail\n', [["1", 'Say "hi"'], ["2", 'A 5" nail']]),
    ],
    ids=lambda value: str(value)[:30],
)
def test_tables_that_have_one_reading(save, caplog, name, data, rows):
    assert rows_of(save(data, name)) == rows
    assert not caplog.messages


@pytest.mark.parametrize(
    ("name", "data", "rows", "warning"),
    [
        ("a.csv", "Pets, by size\nid,text\n1,A\n", [["1", "A"]], "on line 2. The lines above it are skipped"),
        ("a.csv", '"Pets\nid,text\n1,"A"\n', [["1", "A"]], "on line 2"),
        ("a.csv", "By,Ann,\nOn,Monday,\nid,text,n\n1,A,2\n", [["1", "A", "2"]], "on line 3"),
        ("a.csv", "Pet,,Size\nid,text,n\n1,A,2\n", [["1", "A", "2"]], "on line 2"),
        ("a.csv", "Pets\n\ntext\nA\n", [["A"]], "on line 3"),
        ("a.tsv", 'id\ttext\n1\t"No" she said\n2\t"B"\n', [["1", '"No" she said'], ["2", '"B"']], "kept as text"),
        ("a.tsv", 'id\ttext\n1\t"Open\n2\tB\n', [["1", '"Open'], ["2", "B"]], "kept as text"),
        ("a.tsv", 'id\ttext\n1\t"if a:\n\tb"\n', [["1", "if a:\n\tb"]], "opens on line 2 .* closes on line 3"),
        ("a.csv", 'id,text\n1,"A\n2,B"\n3,"C\n4,D"\n', [["1", "A\n2,B"], ["3", "C\n4,D"]], "read as one row"),
        ("a.csv", 'text\n"A\nB"\n', [["A\nB"]], "read as one row"),
    ],
)
def test_a_reading_that_could_lose_rows_is_told_once(save, caplog, name, data, rows, warning):
    path = save(data, name)
    assert rows_of(path) == rows_of(path) == rows
    (message,) = caplog.messages
    assert re.search(warning, message)


@pytest.mark.parametrize(
    ("name", "data", "message"),
    [
        ("a.csv", "n,kind,note\n1,video,A\n2,text,B\n", "It has 'n', 'kind', 'note'; choose one with --column"),
        ("a.csv", "n,kind,note\n\n1,text,B\n\n", "It has 'n', 'kind', 'note'"),
        ("a.csv", "n,kind,note\n1,text,B,c\n2,video,A\n", "It has 'n', 'kind', 'note'"),
        ("a.csv", "n, kind\n1, text\n", "It has 'n', 'kind'"),
        ("a.csv", "n;note\n1;sound,text,video\n2;B\n", "It has 'n', 'note'"),
        ("a.csv", 'n,note\n1,"A\n\ntext\nB"\n', "It has 'n', 'note'"),
        ("a.csv", "word\ncat\ntext\ndog\n", "It has 'word'.* If the header is line 3"),
        ("a.csv", "Text\nid,prompt\n1,A\n", "could be line 1 or line 2"),
        ("a.csv", "n;note\n1;A\n", "Line 1 has 'n', 'note'.*--column"),
        ("a.csv", 'id,text\n1,"No" she said\n', "line 2 .* stray or unclosed quote"),
        ("a.tsv", 'id\ttext\n1\t"Open\n2\tB\n3\tshut"\n', "opens on line 2 .* closes on line 4"),
        ("a.tsv", 'id\ttext\n1\t"Two\nlines"\n2\t"No" she said\n', "line 4 .* stray or unclosed quote"),
    ],
)
def test_ambiguous_tables_are_refused(save, name, data, message):
    with pytest.raises(InvalidRequestError, match=message):
        rows_of(save(data, name))


def test_naming_the_column_settles_the_header(save):
    assert rows_of(save("kind,note\nvideo,A\ntext,B\n"), ["note"]) == [["video", "A"], ["text", "B"]]


def random_cell(rng):
    pieces = ["cat", "text", "Prompt", "7", "é", "€", " ", ",", ";", "\t", "|", '"', "'", "\\", "\n", "\n\n"]
    return "".join(rng.choices(pieces, k=rng.randrange(5)))


def test_written_tables_come_back_whole_or_are_refused(save):
    rng, tables, refused = random.Random(0), 1500, 0
    for _ in range(tables):
        names = rng.sample(["id", "a, b", "Weight\n(kg)", "größe", 'the "best"'], rng.randrange(4))
        names.insert(rng.randint(0, len(names)), "text")
        rows = [[random_cell(rng) for _ in names] for _ in range(rng.randint(1, 5))]
        delimiter, line_end = rng.choice(",;\t|"), rng.choice(["\n", "\r\n", "\r"])
        written = io.StringIO()
        written.write(rng.choice(["", "", "\n", "My table\n\n"]))
        quoting = rng.choice([csv.QUOTE_MINIMAL, csv.QUOTE_ALL])
        csv.writer(written, delimiter=delimiter, quoting=quoting, lineterminator="\n").writerows([names, *rows])
        encoding = rng.choice(["utf-8", "utf-8-sig", "utf-16", "utf-32", "cp1252"])
        data = written.getvalue().replace("\n", line_end).encode(encoding)
        try:
            records = list(reader_of(save(data, "a.tsv" if delimiter == "\t" else "a.csv")))
        except InvalidRequestError:
            refused += 1
            continue
        filled = [dict(zip(names, row, strict=True)) for row in rows if "".join(row).strip()]
        assert [(record.cells, record.fault) for record in records] == [(row, None) for row in filled], data
    assert refused < tables / 20


def test_no_row_of_an_unquoted_tsv_is_lost_without_a_word(save, caplog):
    rng = random.Random(0)
    for number in range(500):
        cells = ["".join(rng.choices(['"', "a", " ", ","], k=rng.randrange(4))) for _ in range(8)]
        lines = [f"{at}\t{cells[at]}\t{cells[at + 4]}\n" for at in range(4)]
        caplog.clear()
        try:
            records = list(reader_of(save("id\ttext\tnote\n" + "".join(lines), f"{number}.tsv")))
        except InvalidRequestError:
            continue
        assert [record.cells["id"] for record in records] == list("0123") or caplog.messages, lines
