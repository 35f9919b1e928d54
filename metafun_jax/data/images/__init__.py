"""Images: decoding, class folders and Omniglot."""
