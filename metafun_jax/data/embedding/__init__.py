"""Feature files from images and texts, through a pretrained Hugging Face encoder."""
