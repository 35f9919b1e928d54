"""Options of `metafun embed`."""

import dataclasses

from metafun_jax.config.options import Options, option


@dataclasses.dataclass(frozen=True)
class EmbedConfig(Options):
    """Embedding."""

    data: str = option("", "A folder of images, or a table of texts.")
    encoder: str = option(
        "",
        "A Hugging Face model, by name or folder, such as facebook/dinov2-small or "
        "sentence-transformers/all-MiniLM-L6-v2.",
    )
    output: str = option("", "New .npz file to write.")
    batch_size: int = option(32, "Images or texts encoded at a time.", at_least=1, below=65_537)
    image_size: int | None = option(
        None,
        "Stretch images to this side, in place of the encoder's own resizing and cropping.",
        at_least=16,
        below=2049,
    )
    folder_labels: bool = option(True, "Take each image's folder, if it has one, as its class.")
    text_column: str = option("", "Column of texts. Defaults to the only one with no other role.")
    prompt: str = option(
        "", "Put before each text, such as 'query: ' for E5. Defaults to the encoder's own."
    )
    label_column: str = option("", "Column of class labels, if there are any.")
    name_column: str = option("", "Column that names the rows. Defaults to their row numbers.")
    split_column: str = option("", "Column that holds train, val or test.")
