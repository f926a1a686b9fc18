"""One module for each family. Every `Family` that a module here defines is found and registered."""
