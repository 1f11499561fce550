"""`tgd viz`: a local page that shows a trace or a recording of rewrites."""
