"""The syntax of model files: strings, comments, numbers, blocks in braces, and XML."""
