import pytest
import requests
import stripe
from aiohttp import web

from checkvalve.policy.sources import pack_file
from tests.integrations.packs.serving import roll_back
from tests.support.proxy import Proxy, call_id
from tests.support.stripe import LocalStripe, new_key
from tests.support.upstream import Api


@pytest.fixture(scope="module")
def api():
    with LocalStripe() as server:
        yield server


def serve_pack(folder, url):
    """As shipped, but with no wait for a reviewer."""
    (folder / "stripe.yaml").write_text(pack_file("stripe").read_text() + "holds: {wait: 0s}\n")
    return Proxy(folder, {}, "--policies", folder / "stripe.yaml", "--upstream", f"stripe={url}")


@pytest.fixture(scope="module")
def proxy(api, tmp_path_factory):
    with serve_pack(tmp_path_factory.mktemp("pack"), api.url) as server:
        yield server


def connect(proxy, url, door):
    session = requests.Session()
    session.trust_env = False
    through = proxy.about["proxy"] if door == "proxy" else None
    return stripe.StripeClient(
        new_key(),
        base_addresses={"api": url if through else proxy.about["gateway"] + "/stripe"},
        http_client=stripe.RequestsClient(session=session, proxy=through),
        max_network_retries=2,
    ).v1


@pytest.fixture
def sdk(api, proxy, door):
    return connect(proxy, api.url, door)


def refused(call, *args):
    with pytest.raises(stripe.StripeError) as caught:
        call(*args)
    return caught.value.json_body["error"]["code"], caught.value.user_message


def held_id(call, *args):
    code, text = refused(call, *args)
    assert code == "held", text
    return text.rpartition(" ")[2].rstrip(")")


def test_a_refund_by_payment_intent_is_judged_on_its_charge(api, sdk):
    intent = api.payment_intent(5000)
    by_intent = {"payment_intent": intent["id"], "amount": 3000}
    assert sdk.refunds.create(by_intent).id == sdk.refunds.create(by_intent).id
    assert "Only 2000 is left" in refused(sdk.refunds.create, by_intent | {"amount": 2500})[1]
    sdk.refunds.create(by_intent | {"amount": 500})
    by_charge = {"charge": intent["latest_charge"]["id"], "amount": 500}
    assert refused(sdk.refunds.create, by_charge)[0] == "mismatch"
    assert api.refunded(intent["latest_charge"]["id"]) == [500, 3000]


def test_a_refund_with_no_amount_is_all_that_is_left(api, sdk):
    small, large = api.charge(5000), api.charge(50000)
    assert sdk.refunds.create({"charge": small}).id == sdk.refunds.create({"charge": small}).id
    assert (
        "Only 0 is left"
        in refused(sdk.refunds.create, {"charge": small, "metadata": {"a": "b"}})[1]
    )
    assert held_id(sdk.refunds.create, {"charge": large})
    assert (api.refunded(small), api.refunded(large)) == ([5000], [])


@pytest.mark.parametrize(
    ("params", "reason"),
    [
        ({"amount": 5}, "Name either a charge or a payment_intent"),
        ({"charge": "ch_none"}, "There is no such charge"),
        ({"payment_intent": "pi_none"}, "There is no such charge"),
        ({"charge": "ch_none", "amount": -5}, "less than the minimum"),
    ],
)
def test_a_refund_that_makes_no_sense_gets_a_plain_reason(sdk, params, reason):
    assert reason in refused(sdk.refunds.create, params)[1]


@pytest.mark.parametrize("when", ["before", "after"])
def test_the_sdk_does_not_notice_a_lost_reply(api, sdk, when):
    charge = api.charge(5000)
    api.post("/v1/refunds", charge=charge, amount=1000)
    earlier = len(api.write_keys())
    api.lose_next_reply(when)
    assert sdk.refunds.create({"charge": charge, "amount": 1000}).amount == 1000
    keys = api.write_keys()[earlier:]
    assert (api.refunded(charge), len(keys), len(set(keys))) == (
        [1000, 1000],
        1 + (when == "before"),
        1,
    )


def test_captures(api, sdk):
    charge = api.charge(5000, capture="false")
    assert "Only 5000 was authorized" in refused(sdk.charges.capture, charge, {"amount": 6000})[1]
    api.lose_next_reply()
    assert sdk.charges.capture(charge).captured
    assert "captured already" in refused(sdk.charges.capture, charge, {"amount": 5000})[1]
    intent = api.payment_intent(5000, capture_method="manual")["id"]
    api.lose_next_reply()
    assert sdk.payment_intents.capture(intent).status == "succeeded"
    assert (
        "nothing to capture"
        in refused(sdk.payment_intents.capture, intent, {"amount_to_capture": 1})[1]
    )
    assert held_id(sdk.charges.capture, api.charge(500000, capture="false"))


def test_a_payout_waits_and_survives_a_lost_reply(api, sdk, proxy, door):
    payout = {"amount": 100 + len(door), "currency": "eur"}
    held = held_id(sdk.payouts.create, payout)
    api.lose_next_reply()
    assert proxy.decide("approve", held)["state"] == "unknown"
    assert sdk.payouts.create(payout).amount == payout["amount"]
    assert [p["amount"] for p in api.get("/v1/payouts")["data"]].count(payout["amount"]) == 1


def test_deletions_and_unnamed_writes_wait(api, sdk, proxy):
    customer = api.customer()["id"]
    held = held_id(sdk.customers.delete, customer)
    assert held_id(sdk.customers.update, customer, {"description": "x"})
    assert sdk.customers.retrieve(customer).description is None
    proxy.decide("approve", held)
    assert api.client.get(f"/v1/customers/{customer}").status_code == 404


def test_a_rollback_cancels_a_pending_payout_and_nothing_that_has_left(api, proxy):
    agent, charge = proxy.agent(api="stripe", key=new_key()), api.charge(5000)
    agent.post("/v1/refunds", data={"charge": charge, "amount": 700}).raise_for_status()
    for amount in (901, 902):
        held = agent.post("/v1/payouts", data={"amount": amount, "currency": "eur"})
        proxy.decide("approve", call_id(held))
    payouts = {payout["amount"]: payout["id"] for payout in api.get("/v1/payouts")["data"]}
    api.post(f"/v1/payouts/{payouts[901]}/cancel")
    statuses, report = roll_back(proxy, agent.run)
    assert statuses == [("payout", "undone"), ("payout", "changed"), ("refund", "irreversible")], (
        report
    )
    assert api.get(f"/v1/payouts/{payouts[902]}")["status"] == "canceled"
    assert api.refunded(charge) == [700]


def test_transfers_wait_and_are_deduplicated_and_reversed_by_account(tmp_path):
    """localstripe has no transfers, and no refund that waits for the customer."""
    with Api() as api, serve_pack(tmp_path, api.url) as proxy:
        sdk = connect(proxy, api.url, "proxy")
        transfer = {"amount": 5, "currency": "usd", "destination": "acct_9"}
        accounts = [{"stripe_account": name} for name in ("acct_1", "acct_1", "acct_2")]
        held = [held_id(sdk.transfers.create, transfer, account) for account in accounts]
        assert (held[0] == held[1] != held[2], api.writes) == (True, [])
        proxy.decide("approve", held[2])
        assert [seen.header("Stripe-Account") for seen in api.effects] == ["acct_2"]

        async def made(request):
            return web.json_response({"id": "tr_1", "status": "requires_action"})

        api.handlers = {"/v1/transfers": made, "/v1/refunds": made}
        api.records["/v1/transfers/tr_1"] = {"id": "tr_1", "amount_reversed": 0}
        api.records["/v1/charges/ch_1"] = {
            "id": "ch_1",
            "amount": 9,
            "amount_refunded": 0,
            "captured": True,
        }
        agent = proxy.agent(api="stripe")
        agent.headers["Stripe-Account"] = "acct_3"
        proxy.decide("approve", call_id(agent.post("/v1/transfers", data=transfer)))
        agent.post("/v1/refunds", data={"charge": "ch_1"}).raise_for_status()
        assert roll_back(proxy, agent.run)[0] == [("refund", "undone"), ("transfer", "undone")]
        assert [(seen.path, seen.header("Stripe-Account")) for seen in api.effects[1:]] == [
            ("/v1/refunds/tr_1/cancel", "acct_3"),
            ("/v1/transfers/tr_1/reversals", "acct_3"),
        ]


@pytest.mark.parametrize("headers", [{}, {"Idempotency-Key": "ours"}], ids=["no key", "own key"])
def test_of_two_equal_refunds_the_one_whose_event_names_the_sent_key_is_ours(tmp_path, headers):
    """localstripe's events name no request."""
    keys = {}

    async def refunds(request):
        if request.method == "POST":
            keys.update(re_other="another", re_ours=request.headers["Idempotency-Key"])
            request.transport.abort()
        return web.json_response({"data": [{"id": it, "amount": 5, "created": 1} for it in keys]})

    async def events(request):
        made = [
            {"data": {"object": {"id": refund}}, "request": {"idempotency_key": key}}
            for refund, key in keys.items()
        ]
        return web.json_response({"data": made})

    with Api() as api, serve_pack(tmp_path, api.url) as proxy:
        api.handlers = {"/v1/refunds": refunds, "/v1/events": events}
        charge = {"id": "ch_1", "amount": 90, "amount_refunded": 0, "captured": True}
        api.records["/v1/charges/ch_1"] = charge
        agent, refund = proxy.agent(api="stripe"), {"charge": "ch_1", "amount": 5}
        assert agent.post("/v1/refunds", data=refund, headers=headers).status_code == 502
        assert agent.post("/v1/refunds", data=refund).json()["id"] == "re_ours"
        assert len(api.writes) == 1
