"""Where the files of a repository and of a run lie, who uses them, and whether they changed."""
