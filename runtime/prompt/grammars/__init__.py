"""From schemas, regexes and limits on a reply to grammars, and llguidance's masks for them."""
