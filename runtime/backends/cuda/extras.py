"""What this back end needs installed."""

EXTRAS = "`pip install 'tgd[cuda13]'` for drivers from 580 and cards from Turing on, or else `'tgd[cuda12]'`"
ADVICE = f"The cuda back end needs NVIDIA's driver, and the extra for it: {EXTRAS}."
