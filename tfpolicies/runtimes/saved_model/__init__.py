"""The SavedModel that TF Serving takes: writing it, its directories, and running it here."""
