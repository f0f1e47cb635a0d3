"""Models and tokenizers from Hugging Face. None may bring code of its own."""

import contextlib
import copy
import json
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import nn

from piper.capture.subject import Subject
from piper.errors import InputError, suggest
from piper.inputs.text import read_text, shown
from piper.job.keys import unknown_key
from piper.job.models.hub_shapes import shape_of, sizes_of
from piper.job.models.source import LanguageSource
from piper.job.spec import JobSpec
from piper.job.tables import BYTES, ModelTable
from piper.models import PRESETS
from piper.models.config import MAX_LAYERS
from piper.releases import check_transformers
from piper.training.storage.adapters import holds_adapter
from piper.training.storage.pretrained import INDEX_FILE, WEIGHTS_FILE, Found, report_unmatched

_DEFAULT_SEQ_LEN = 1024
_SAFETENSORS = ("*.safetensors", INDEX_FILE)
_WEIGHT_FILES = (*_SAFETENSORS, "pytorch_model*.bin", "pytorch_model.bin.index.json")
_OTHER_WEIGHTS = ("*.gguf", "*.pt", "*.pth", "*.ckpt", "*.h5", "*.msgpack", "*.onnx", "*model*.bin",
                  "*.safetensors.*")  # fmt: skip
_CONFIG_FILE, _CONFIG_MIB = "config.json", 64


class HubSource(LanguageSource):
    """A causal language model by its id, its folder or its configuration file."""

    def __init__(self, job: JobSpec) -> None:
        super().__init__(job)
        name = job.model.name
        with job.places.blame("model.name"):
            self.config = _config(name)
        self._change(self.config, job.model.shape, "model")
        text = self.config.get_text_config()
        if isinstance(layers := getattr(text, "num_hidden_layers", 0), int) and layers > MAX_LAYERS:
            message = f"the model has {layers:,} layers, and Piper takes at most {MAX_LAYERS:,}."
            raise job.places.error("model.num_hidden_layers", f"{message} Lower num_hidden_layers.")
        self.seq_len, self.vocab = self._seq_len(text), text.vocab_size
        self.shape = shape_of(text, self.seq_len)
        self.tokenizer = str(Path(name).parent) if _is_file(name) else name
        settings = self.config.to_json_string(use_diff=False)
        self.cache_key = f"transformers {_transformers().__version__} {settings}"

    @property
    def sizes(self) -> dict[str, Any]:
        return super().sizes or {**sizes_of(self.config.get_text_config()), "seq_len": self.seq_len}

    @property
    def stored_dtype(self) -> torch.dtype | None:
        return self.config.dtype if self._weights() else None

    def build(self, real_weights: bool) -> nn.Module:
        models, config = _transformers().AutoModelForCausalLM, copy.deepcopy(self.config)
        options: dict[str, Any] = {"dtype": self.weight_dtype, "trust_remote_code": False}
        weights = self._weights() if real_weights else None
        with self.job.places.blame("model.name"), _explained(f"cannot load {self.job.name}"):
            if weights is None:
                return models.from_config(config, **options)
            with _without_bars():
                options |= {"config": config, "output_loading_info": True}
                model, report = models.from_pretrained(weights, **options)
            if missing := sorted(report["missing_keys"] & dict(model.named_parameters()).keys()):
                raise InputError(f"{weights} has no {missing[0]}. Name weights that are whole.")
        report_unmatched(weights, sorted(report["missing_keys"]), sorted(report["unexpected_keys"]))
        return model

    def starting_point(self, blank: Subject | None = None) -> tuple[Subject, Found]:
        subject, found = super().starting_point(blank)
        module: Any = subject.module
        with contextlib.suppress(OSError, ValueError):  # it need not have any
            module.generation_config = _transformers().GenerationConfig.from_pretrained(
                self.tokenizer
            )
        if self.job.train.tokenizer not in (None, BYTES) and module.can_generate():
            with self.job.places.blame("train.tokenizer"):
                _stop_also_at(module.generation_config, load_tokenizer(self.job_tokenizer))
        return subject, found

    def weight_files(self) -> Path | None:
        """None unless they are safetensors that need no dequantising."""
        name = self._weights()
        if (
            (given := super().weight_files())
            or not name
            or hasattr(self.config, "quantization_config")
        ):
            return given
        with self.job.places.blame("model.name"), _explained(f"cannot load {self.job.name}"):
            folder = Path(name) if Path(name).is_absolute() else _downloaded(name)
        return folder if folder and _first_in(folder, _SAFETENSORS) else None

    def is_built_whole(self, subject: Subject) -> bool:
        """Weights in any other form are left to `from_pretrained`."""
        return self._weights() is not None or super().is_built_whole(subject)

    def _weights(self) -> str | None:
        path = Path(self.job.model.name)
        if not path.is_absolute():
            return self.job.model.name
        folder = path.parent if path.name == "config.json" else path
        if _first_in(folder, _WEIGHT_FILES):
            return str(folder)
        if not self.job.model.weights and (other := _first_in(folder, _OTHER_WEIGHTS)):
            raise self.job.places.error(
                "model.name",
                f"{shown(other)} looks like weights, in a form that Piper does not read. Convert "
                f"them to safetensors. For fresh weights, copy {_CONFIG_FILE} to another folder.",
            )
        return None

    def origin(self, found: Found) -> str:
        if not found and (weights := self._weights()):
            return f"the weights of {shown(Path(weights))}"
        return super().origin(found)

    def _change(self, config: Any, changes: Mapping[str, Any], table: str) -> None:
        """A table changes only those keys of an inner configuration that it names."""
        known, places = {*config.to_dict(), *config.attribute_map}, self.job.places
        for key, value in changes.items():
            if key not in known:
                if key in config.get_text_config().to_dict():
                    message = f"this model has {key} under text_config."
                    fix = f"Write text_config = {{ {key} = ... }}."
                    raise places.error(f"{table}.{key}", f"{message} {fix}")
                own = ModelTable.model_fields if table == "model" else ()
                raise unknown_key(places, table, key, {*known, *own})
            if isinstance(inner := getattr(config, key, None), _transformers().PreTrainedConfig):
                if not isinstance(value, dict):
                    message = f"{key} is a table. Write {key} = {{ key = value }}."
                    raise places.error(f"{table}.{key}", message)
                self._change(inner, value, f"{table}.{key}")
            else:
                merged = (
                    inner | value if isinstance(inner, dict) and isinstance(value, dict) else value
                )
                with places.blame(f"{table}.{key}"), _explained(f"{key} cannot be {value!r}"):
                    setattr(config, key, merged)

    def _seq_len(self, config: Any) -> int:
        positions = getattr(config, "max_position_embeddings", None)
        seq_len = self.job.model.seq_len or min(_DEFAULT_SEQ_LEN, positions or _DEFAULT_SEQ_LEN)
        if positions and seq_len > positions and not getattr(config, "rope_parameters", None):
            message = f"seq_len = {seq_len}, but the model has {positions} positions. Lower it."
            raise self.job.places.error("model.seq_len", message)
        return seq_len


def _stop_also_at(settings: Any, tokenizer: Any) -> None:
    """The model learns to end with this tokenizer's end token."""
    own = settings.eos_token_id
    ends = own if isinstance(own, list) else [own] * (own is not None)
    if tokenizer.eos_token_id not in (None, *ends):
        settings.eos_token_id = [*ends, tokenizer.eos_token_id]


def _first_in(folder: Path, patterns: Iterable[str]) -> Path | None:
    return next((path for pattern in patterns for path in sorted(folder.glob(pattern))), None)


def _downloaded(name: str) -> Path | None:
    """The folder, in the hub's cache, with the model's safetensors."""
    from huggingface_hub import errors, hf_hub_download

    for file in (WEIGHTS_FILE, INDEX_FILE):
        try:
            path = Path(hf_hub_download(name, file))
        except errors.EntryNotFoundError:
            continue
        shards = json.loads(path.read_bytes())["weight_map"].values() if file == INDEX_FILE else ()
        for shard in sorted({*shards}):
            hf_hub_download(name, shard)
        return path.parent
    return None


def load_tokenizer(name: str) -> Any:
    fix = 'Set tokenizer under [train] to a Hugging Face id or folder, or to "bytes".'
    with _explained(f"cannot load a tokenizer from {shown(Path(name))}", fix):
        options: dict[str, Any] = {"trust_remote_code": False}
        if _is_file(str(file := Path(name, _CONFIG_FILE))):
            with contextlib.suppress(ValueError):  # a model that the library does not know
                options["config"] = _config_in(file)
        tokenizer = _transformers().AutoTokenizer.from_pretrained(name, **options)
    # For a folder with a configuration alone, transformers makes up a tokenizer with no words.
    if len(tokenizer) <= len(tokenizer.all_special_tokens):
        raise InputError(f"{shown(Path(name))} has no tokenizer. {fix}")
    return tokenizer


def _config(name: str) -> Any:
    path = Path(name)
    if path.is_absolute():
        if holds_adapter(folder := path.parent if path.name == _CONFIG_FILE else path):
            raise InputError(
                f"{shown(folder)} holds a LoRA adapter. Name its base model here and, to go on "
                "training it, set weights to this folder. Or merge it first, with --merge."
            )
        if not _is_file(name) and not _is_file(str(path / "config.json")):
            raise InputError(f"{shown(path)} is neither a file nor a folder with a config.json.")
        failure, fix = f"cannot read a model's configuration from {shown(path)}", ""
    else:
        failure = f"'{name}' is no preset or folder, and could not be had from Hugging Face"
        fix = f"Or use a preset. {suggest(name.rpartition('/')[2].lower(), PRESETS)}"
    transformers = _transformers(f"{failure} without transformers. {fix}\n")
    check_transformers()
    with _explained(failure, fix):
        if path.is_absolute():
            config = _config_in(path if _is_file(name) else path / _CONFIG_FILE)
        else:
            config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
    if type(config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
        raise InputError(
            f"{shown(path)} is a {config.model_type} model, not a causal language model. "
            "Build it in a file.py:function."
        )
    return config


def _config_in(file: Path) -> Any:
    """The library reads only plain UTF-8, so it gets a copy."""
    text = read_text(file, "configuration", _CONFIG_MIB)
    json.loads(text)  # its own message would name the copy
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, _CONFIG_FILE).write_text(text, encoding="utf-8")
        try:
            config = _transformers().AutoConfig.from_pretrained(folder, trust_remote_code=False)
        except ValueError as error:
            raise ValueError(str(error).replace(folder, str(file.parent))) from None
    config.name_or_path = str(file.parent)
    return config


def _is_file(name: str) -> bool:
    with contextlib.suppress(OSError):
        return Path(name).is_absolute() and Path(name).is_file()
    return False


def _transformers(context: str = "") -> Any:
    try:
        import transformers
    except ImportError:
        fix = "For Hugging Face's models and tokenizers: pip install transformers"
        raise InputError(context + fix) from None
    return transformers


@contextlib.contextmanager
def _without_bars() -> Iterator[None]:
    """The library's progress bars would garble a log, and draw over a command's own."""
    logging = _transformers().logging
    was_enabled = logging.is_progress_bar_enabled()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        if was_enabled:
            logging.enable_progress_bar()


@contextlib.contextmanager
def _explained(failure: str, fix: str = "") -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except Exception as error:  # the hub, its client and each file format have types of their own
        cause = " ".join(str(error).strip().split("\n")[:2])
        if "trust_remote_code" in str(error):
            cause = "It needs code of its own, which Piper does not run."
            fix = "Build it in a file.py:function."
        raise InputError(f"{failure}.\n  {cause[:400]}\n{fix}".rstrip()) from None
