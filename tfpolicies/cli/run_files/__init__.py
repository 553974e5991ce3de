"""The files of a run that people edit by hand, or save from a spreadsheet."""
