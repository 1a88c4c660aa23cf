"""Click models: DLRM on labelled rows, with a static table or dynamic ones."""
