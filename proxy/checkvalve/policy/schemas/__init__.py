"""The JSON Schemas in a policy: `building` checks a schema, and `validating` a value against it."""
