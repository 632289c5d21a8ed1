"""Only a name that stored pickles use. Bundles are in `runtime/aot/bundles`."""
