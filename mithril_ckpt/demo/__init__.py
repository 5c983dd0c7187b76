"""`mithril demo`: a training run that is killed in several ways, and ends as if nothing had happened."""
