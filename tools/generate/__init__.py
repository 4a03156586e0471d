"""Writers of test data, synthetic models and the README's chart."""
