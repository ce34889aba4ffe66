"""The command line: `arguments` parses it, `commands` calls the API, and `main` joins the two."""
