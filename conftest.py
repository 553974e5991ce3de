"""Lets pytest run tests that are written for absltest."""

from absl import flags

# absltest.main() would parse the flags; create_tempdir() reads one of them.
flags.FLAGS.mark_as_parsed()
