"""Passes that simplify a program and put it in the form that later passes expect."""
