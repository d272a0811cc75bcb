"""The three ways in which architectures wire a back end's ops together."""
