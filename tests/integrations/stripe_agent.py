"""An ordinary script with the real SDK. It knows nothing of Checkvalve."""

import json
import sys

import stripe

stripe.api_base, twice, small, shared, large = sys.argv[1:]
stripe.api_key = "sk_test_agent"


def refund(charge, amount):
    try:
        result = stripe.Refund.create(charge=charge, amount=amount).id
    except stripe.StripeError as error:
        result = [error.http_status, error.user_message]
    print(json.dumps(result), flush=True)


refund(twice, 1000)
refund(twice, 1000)
refund(small, 6000)
stripe.Charge.retrieve(shared)
print('"read"', flush=True)
input()
refund(shared, 500)
refund(large, 20000)
refund(large, 20000)
