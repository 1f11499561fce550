"""`tgd bench`: what a cluster can do. Every result that is timed is also checked."""
