"""From a request and a state to decisions and their propensities."""
