"""The names are those of GA4, Segment, Amazon Personalize and public logs."""

import pytest

from rankline_contract.recommender.event_types import Meaning, like_the_log, meaning, usual_targets

SPELLINGS = {
    Meaning.PURCHASE: "purchase|Purchase|Order Completed|order_placed|checkout_completed|BUY"
    "|transaction|in_app_purchase|orderCompleted|Completed Order|ecommerce_purchase",
    Meaning.CART: "add_to_cart|addtocart|Product Added|cart|begin_checkout|Checkout Started",
    Meaning.CLICK: "click|Product Clicked|select_item",
    Meaning.VIEW: "view|Product Viewed|view_item|page_view|pv|impression",
    Meaning.REMOVAL: "remove|Product Removed|remove_from_cart|refund|Order Refunded|return"
    "|Order Cancelled|unlike|undislike",
    Meaning.DISLIKE: "not_interested|Not Interested|notInterested|dislike|thumbs_down|hide",
    Meaning.OTHER: "like|share|review|play|interested|returning_visit|purchase_intent|покупка",
}


@pytest.mark.parametrize("expected", SPELLINGS)
def test_the_usual_spellings_are_known(expected):
    assert [name for name in SPELLINGS[expected].split("|") if meaning(name) is not expected] == []


@pytest.mark.parametrize(
    ("types", "targets"),
    [
        (["Order Completed", "Product Viewed", "Product Removed"], ["Order Completed"]),
        (["view", "like", "remove", "dislike"], ["view", "like"]),
    ],
)
def test_purchases_are_the_targets_and_a_removal_never_is(types, targets):
    assert usual_targets(types) == targets


@pytest.mark.parametrize(
    ("posted", "same"),
    [
        (["view"], ["view"]),
        (["view", "dislike"], ["view"]),
        (["view", "remove"], []),
        (["view", "click"], ["click"]),
        (["view", "click", "cart"], []),
        (["view", "click", "order"], ["order"]),
    ],
)
def test_which_posted_types_stand_for_a_log_without_types(posted, same):
    assert like_the_log(posted) == same
