"""The file format of policies and critics, and what loading one refuses."""
