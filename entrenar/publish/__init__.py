"""What `push` uploads: the files of a result, without local paths, and a model card."""
