"""From a request to cells, each of which will run or is a SKIP."""
