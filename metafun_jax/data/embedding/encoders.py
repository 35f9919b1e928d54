"""Pretrained Hugging Face encoders. No code that comes with a model is run."""

import abc
import contextlib
import inspect
import logging
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import rich.console
import rich.progress
from jaxtyping import Float
from PIL import Image

from metafun_jax.config.embedding import EmbedConfig
from metafun_jax.console import say
from metafun_jax.data.images.pixels import open_image
from metafun_jax.errors import MetaFunError

try:
    import sentence_transformers
    import torch
    import transformers
except ImportError:
    raise MetaFunError("embedding needs the embed extra: pip install '.[embed]'") from None

_DECODED_SIDE = 512  # This is larger than the images that encoders read.
_AVERAGED = ("ijepa",)  # Their authors take the mean over patches, as they have no class token.
_LOADING = ("cannot be loaded", "check the name and the connection")


class Encoder(abc.ABC):
    """A model in evaluation mode, on a GPU if there is one."""

    kind: str  # "image" or "text".

    def __init__(self, config: EmbedConfig):
        self.config = config
        folder = Path(config.encoder).expanduser()
        self.source = str(folder.resolve()) if folder.is_dir() else config.encoder
        # The name holds all that changes the features, so that a run can refuse other ones.
        self.name = self.source + (f" --image_size={size}" if (size := config.image_size) else "")
        transformers.logging.set_verbosity_error()
        transformers.logging.disable_progress_bar()

    def load(self, kind: Any) -> tuple[Any, bool]:
        """The model, and whether it has a trained pooler."""
        with self._failing(*_LOADING):
            model, report = kind.from_pretrained(
                self.source, dtype=torch.float32, trust_remote_code=False, output_loading_info=True
            )
        # Weights that a checkpoint lacks are drawn at random, anew for each file.
        if any("pooler" not in key for key in report["missing_keys"]):
            raise MetaFunError(f"--encoder={self.source} lacks some weights; choose another")
        return model, not report["missing_keys"]

    def encode(self, inputs: Sequence[Any]) -> Float[np.ndarray, "rows features"]:
        size, console = self.config.batch_size, rich.console.Console(stderr=True)
        starts = rich.progress.track(
            range(0, len(inputs), size), "Embedding", console=console, transient=True
        )
        with torch.inference_mode(), self._unfit():
            parts = [self.encode_batch(inputs[i : i + size]).cpu().numpy().copy() for i in starts]
        return np.concatenate(parts)

    @abc.abstractmethod
    def encode_batch(self, inputs: Sequence[Any]) -> torch.Tensor:
        """A row of features for each input."""

    def _unfit(self) -> contextlib.AbstractContextManager:
        return self._failing(f"cannot encode these {self.kind}s", f"choose one for {self.kind}s")

    @contextlib.contextmanager
    def _failing(self, problem: str, remedy: str) -> Iterator[None]:
        try:
            yield
        except MetaFunError:
            raise
        except Exception as error:  # Each architecture and file format fails in its own way.
            cause = str(error).strip().partition("\n")[0][:200]
            raise MetaFunError(f"--encoder={self.source} {problem} ({cause}); {remedy}") from None


class ImageEncoder(Encoder):
    """The model's pooled output, or else its class token, or the mean that its authors take."""

    kind = "image"

    def __init__(self, config: EmbedConfig):
        super().__init__(config)
        self.model, self.has_pooler = self.load(transformers.AutoModel)
        self.model.to("cuda" if torch.cuda.is_available() else "cpu").eval()
        kind = self.model.config.model_type
        if kind == "vit_mae":  # It hides most patches at random, even in evaluation.
            self.model.config.mask_ratio = 0.0
            self.name += " (every patch)"
        self.averaged = kind in _AVERAGED
        self.name += " (mean of patches)" * self.averaged
        with self._unfit():
            # One backend, so that features do not change when torchvision is installed.
            self.processor = transformers.AutoImageProcessor.from_pretrained(
                self.source, backend="pil", trust_remote_code=False
            )

    def encode_batch(self, inputs: Sequence[Path]) -> torch.Tensor:
        images = [open_image(path, str(path), _DECODED_SIDE).convert("RGB") for path in inputs]
        options = {}
        if side := self.config.image_size:
            images = [image.resize((side, side), Image.Resampling.BICUBIC) for image in images]
            options = {"do_resize": False, "do_center_crop": False}
        batch = self.processor(images, return_tensors="pt", **options).to(self.model.device)
        # A model of both images and texts, such as CLIP, has a method for each.
        forward = getattr(self.model, "get_image_features", self.model.forward)
        if side and "interpolate_pos_encoding" in inspect.signature(forward).parameters:
            batch["interpolate_pos_encoding"] = True
        output = forward(**batch)
        if self.averaged:
            return output.last_hidden_state.mean(1)
        if self.has_pooler and output.get("pooler_output") is not None:
            return output.pooler_output.flatten(1)
        if not hasattr(getattr(self.model, "embeddings", None), "cls_token"):
            raise MetaFunError(
                f"--encoder={self.source} has no pooled output and no class token, so it is not "
                "clear what stands for a whole image; choose another"
            )
        return output.last_hidden_state[:, 0]


class TextEncoder(Encoder):
    """As sentence-transformers has it: with the model's own pooling, prompt and length."""

    kind = "text"

    def __init__(self, config: EmbedConfig):
        super().__init__(config)
        logging.getLogger("sentence_transformers").setLevel(logging.ERROR)
        with self._failing(*_LOADING):
            self.model = model = sentence_transformers.SentenceTransformer(
                self.source, trust_remote_code=False, model_kwargs={"dtype": torch.float32}
            )
        if model.transformers_model is not None:
            self.load(type(model.transformers_model))  # This refuses missing weights.
        self.prompt = config.prompt or model.prompts.get(model.default_prompt_name) or ""
        self.name += f" --prompt={self.prompt!r}" if self.prompt else ""
        # The name mentions any step other than the usual mean over tokens.
        steps = [getattr(step, "pooling_mode", type(step).__name__) for step in model]
        if own := [step for step in steps if step not in ("Transformer", "mean", "Normalize")]:
            self.name += f" ({', '.join(map(str, own))})"
        self.cut = 0

    def encode(self, inputs: Sequence[str]) -> Float[np.ndarray, "rows features"]:
        # Texts of like length share a batch, which leaves little padding.
        order = np.argsort([len(text) for text in inputs], kind="stable")
        features = super().encode([inputs[index] for index in order.tolist()])
        if self.cut:
            most = self.model.max_seq_length
            say(f"{self.cut:,} texts reach the encoder's {most:,} tokens and end there.")
        return features[np.argsort(order)]

    def encode_batch(self, inputs: Sequence[str]) -> torch.Tensor:
        # A model that also reads images would open a bare text that looks like a path or a URL.
        texts = [{"text": text} for text in inputs]
        if (mask := self.model.preprocess(texts, self.prompt).get("attention_mask")) is not None:
            self.cut += int((mask.sum(1) == self.model.max_seq_length).sum())
        return self.model.encode(
            texts,
            prompt=self.prompt,
            batch_size=len(texts),
            convert_to_tensor=True,
            show_progress_bar=False,
        )
