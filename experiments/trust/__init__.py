"""How far intervals, sets, novelty and audits can be trusted, beside their peers."""
