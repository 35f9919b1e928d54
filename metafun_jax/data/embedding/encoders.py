"""Pretrained Hugging Face encoders. No code that comes with a model is run."""

import contextlib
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
    import torch
    import transformers
except ImportError:
    raise MetaFunError("embedding needs the embed extra: pip install '.[embed]'") from None

_DECODED_SIDE = 512  # Above what encoders read.


class Encoder:
    """A model in evaluation mode, on a GPU if there is one."""

    kind: str  # "image" or "text".

    def __init__(self, config: EmbedConfig):
        self.config = config
        folder = Path(config.encoder).expanduser()
        self.source = str(folder.resolve()) if folder.is_dir() else config.encoder
        # The flags that make the same features, which is what runs compare.
        self.name = self.source + (f" --image_size={size}" if (size := config.image_size) else "")
        transformers.logging.set_verbosity_error()
        transformers.logging.disable_progress_bar()
        with self._failing("cannot be loaded", "check the name and the connection"):
            self.model, report = transformers.AutoModel.from_pretrained(
                self.source, dtype=torch.float32, trust_remote_code=False, output_loading_info=True
            )
        # Weights that a checkpoint lacks are drawn at random, anew for each file.
        self.has_pooler = not any("pooler" in key for key in report["missing_keys"])
        if any("pooler" not in key for key in report["missing_keys"]):
            raise MetaFunError(f"--encoder={self.source} lacks some weights; choose another")
        self.model.to("cuda" if torch.cuda.is_available() else "cpu").eval()

    def encode(self, inputs: Sequence[Any]) -> Float[np.ndarray, "rows features"]:
        size, console = self.config.batch_size, rich.console.Console(stderr=True)
        starts = rich.progress.track(
            range(0, len(inputs), size), "Embedding", console=console, transient=True
        )
        with torch.inference_mode(), self._unfit():
            parts = [self.encode_batch(inputs[i : i + size]).cpu().numpy().copy() for i in starts]
        return np.concatenate(parts)

    def encode_batch(self, inputs: Sequence[Any]) -> torch.Tensor:
        raise NotImplementedError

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
    """The model's pooled output or, if it has none, its first token."""

    kind = "image"

    def __init__(self, config: EmbedConfig):
        super().__init__(config)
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
        output = getattr(self.model, "get_image_features", self.model)(**batch)
        if self.has_pooler and output.get("pooler_output") is not None:
            return output.pooler_output.flatten(1)
        return output.last_hidden_state[:, 0].flatten(1)


class TextEncoder(Encoder):
    """The mean of the model's last hidden states over a text's tokens."""

    kind = "text"

    def __init__(self, config: EmbedConfig):
        super().__init__(config)
        with self._unfit():
            self.tokenizer = transformers.AutoTokenizer.from_pretrained(
                self.source, trust_remote_code=False
            )
        positions = getattr(self.model.config, "max_position_embeddings", 512)
        self.max_tokens = min(self.tokenizer.model_max_length, positions)
        self.cut = 0

    def encode(self, inputs: Sequence[str]) -> Float[np.ndarray, "rows features"]:
        # Texts of like length share a batch, which leaves little padding.
        order = np.argsort([len(text) for text in inputs], kind="stable")
        features = super().encode([inputs[index] for index in order.tolist()])
        if self.cut:
            say(f"{self.cut:,} texts reach the encoder's {self.max_tokens:,} tokens and end there.")
        return features[np.argsort(order)]

    def encode_batch(self, inputs: Sequence[str]) -> torch.Tensor:
        batch = self.tokenizer(
            inputs, padding=True, truncation=True, max_length=self.max_tokens, return_tensors="pt"
        ).to(self.model.device)
        mask = batch["attention_mask"][..., None]
        self.cut += int((mask.sum(1) == self.max_tokens).sum())
        return (self.model(**batch).last_hidden_state * mask).sum(1) / mask.sum(1)
