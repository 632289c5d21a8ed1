"""Passes that plan how data moves, and where it lies in shared and tensor memory."""
