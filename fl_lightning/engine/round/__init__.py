"""One round: the upload, the aggregation, the server's optimizer and the commit."""
