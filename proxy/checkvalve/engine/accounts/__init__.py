"""An account outlives its credential.

`sign_in` learns from the token exchanges that pass, which is proof. `lookalikes` deals with a write
that equals an earlier one but for its credential, where there may be no proof.
"""
