"""What the compiler made of a build, and why: as data, as text and as a page."""
