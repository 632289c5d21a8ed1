"""A suite for each application kernel, named after its file. FLA is optional, so a peer imports it when called."""
