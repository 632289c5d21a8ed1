"""The parts of emission that name no vendor's instruction."""
