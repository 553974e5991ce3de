"""Files and their formats, forks, imports, and the private names of other projects."""
