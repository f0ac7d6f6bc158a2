"""From files to batches: `readers` open them, `infer` makes a spec, and a `Dataset` reads by that spec."""
