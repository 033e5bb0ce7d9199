"""Privacy accounting: mechanisms record what they did, and one ledger turns that into statements."""
