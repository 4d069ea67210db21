"""What a model's small files say: its config, its tokenizer and its generation config."""

from dataclasses import dataclass
from pathlib import Path

from oddsmith.base import checks as check
from oddsmith.base.json_data import JsonObject, without_nulls
from oddsmith.checkpoints.files import ModelFiles, read_json
from oddsmith.checkpoints.finding import find_model
from oddsmith.checkpoints.gguf import generation as gguf_generation
from oddsmith.checkpoints.gguf.tokenizer import tokenizer_from
from oddsmith.config import EngineArgs
from oddsmith.errors import ModelLoadError
from oddsmith.text.chat import compile_template, read_template
from oddsmith.text.tokenizer import Tokenizer


@dataclass(frozen=True)
class Checkpoint:
    files: ModelFiles
    config: JsonObject
    """config.json, with the caller's overrides. A GGUF file's has only BOS and EOS: its family makes the rest."""
    tokenizer_files: ModelFiles

    def gguf_settings(self, files: ModelFiles) -> JsonObject:
        """The file's keys, with the caller's overrides of them."""
        return _gguf_settings(files, self.config)

    def load_tokenizer(self, chat_template: object = None) -> Tokenizer:
        template = None
        if chat_template:
            template = read_template(chat_template)
            compile_template(template)
        return self._gguf_tokenizer(template) if self.tokenizer_files.is_gguf else self._json_tokenizer(template)

    def _gguf_tokenizer(self, chat_template: str | None) -> Tokenizer:
        files = self.tokenizer_files
        settings = self.gguf_settings(files)
        tokenizer, config = tokenizer_from(files.gguf().header.vocabulary() | settings)
        return Tokenizer(tokenizer, config, chat_template or gguf_generation.chat_templates(settings))

    def _json_tokenizer(self, chat_template: str | None) -> Tokenizer:
        files = self.tokenizer_files
        config = {**self.config, **files.json("special_tokens_map.json"), **files.json("tokenizer_config.json")}
        template = files.json("chat_template.json").get("chat_template", config.get("chat_template"))
        if chat_template:
            template = chat_template
        elif (files.folder / "chat_template.jinja").is_file():
            template = read_template(files.folder / "chat_template.jinja")
        elif isinstance(template, list):
            template = {entry.get("name"): entry.get("template") for entry in template if isinstance(entry, dict)}
        return Tokenizer(self.tokenizer_file(), config, template)

    def tokenizer_file(self) -> Path:
        files = self.tokenizer_files
        return files.weight_files()[0] if files.is_gguf else files.required("tokenizer.json")

    def tokenizer_class(self) -> str:
        """The class of Transformers' that reads these files."""
        named = self.tokenizer_files.json("tokenizer_config.json").get("tokenizer_class")
        return str(named or "PreTrainedTokenizerFast")

    def eos_ids(self, tokenizer: Tokenizer) -> list[int]:
        """The tokenizer's own comes first."""
        configured = self.files.json("generation_config.json").get("eos_token_id", self.config.get("eos_token_id"))
        ids = [tokenizer.eos_token_id, *(configured if isinstance(configured, list) else [configured])]
        if self.files.is_gguf:
            ids += gguf_generation.other_stop_ids(self.gguf_settings(self.files), tokenizer)
        if not all(isinstance(token, int | None) for token in ids):
            raise ModelLoadError(
                f"The model's eos_token_id must be an id or a list of ids, not {check.shown(configured)}."
            )
        return list(dict.fromkeys(token for token in ids if token is not None))

    def generation_config(self, source: str) -> JsonObject:
        """`source` is the engine's option of that name."""
        if source == "auto" and self.files.is_gguf:
            return gguf_generation.generation_config(self.gguf_settings(self.files))
        if source == "auto":
            return self.files.json("generation_config.json")
        if source == "vllm":
            return {}
        file = Path(source).expanduser() / "generation_config.json"
        if not file.is_file():
            check.refuse("generation_config", source, '"auto", "vllm" or a folder that holds generation_config.json')
        return read_json(file)


def open_checkpoint(args: EngineArgs) -> Checkpoint:
    files = find_model(str(args.model), args.revision, args.download_dir, args.hf_token)
    own = _gguf_config(files, args) if files.is_gguf else read_json(files.required("config.json"))
    config = {**own, **(args.hf_overrides or {})}
    tokenizer_files = files
    if args.tokenizer or args.tokenizer_revision:
        name = str(args.tokenizer or args.model)
        tokenizer_files = find_model(name, args.tokenizer_revision, args.download_dir, args.hf_token, "tokenizer.json")
    return Checkpoint(files, config, tokenizer_files)


def _gguf_config(files: ModelFiles, args: EngineArgs) -> JsonObject:
    if args.model_impl == "transformers":  # Before the download, which reading any key needs.
        check.refuse("model_impl", args.model_impl, "auto or native for a GGUF file")
    overrides = args.hf_overrides or {}
    sections = sorted({key.partition(".")[0] for key in files.gguf().header.settings})
    for key in _gguf_keys(overrides):
        if key.partition(".")[0] not in sections:  # Nothing would read it, or refuse it.
            check.refuse("hf_overrides", key, f"a key in one of the file's sections, {check.shown(sections)}")
    settings = _gguf_settings(files, overrides)
    return {f"{role}_token_id": gguf_generation.token_id(settings, role) for role in ("bos", "eos")}


def _gguf_settings(files: ModelFiles, overrides: JsonObject) -> JsonObject:
    """A null removes a key."""
    return without_nulls(files.gguf().header.settings | _gguf_keys(overrides))


def _gguf_keys(overrides: JsonObject) -> JsonObject:
    """GGUF's keys have dots, and those of config.json have none."""
    return {key: value for key, value in overrides.items() if isinstance(key, str) and "." in key}
