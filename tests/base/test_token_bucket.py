import msgspec

from lbservice.base.token_bucket import TokenBucket


def test_it_refills_with_time_but_never_past_its_size():
    bucket = TokenBucket(size=5, per_second=2)
    bucket.take(100, 4)
    assert [bucket.tokens(now) for now in (100, 101, 500)] == [1, 3, 5]


def test_an_overdraft_is_paid_off_first():
    bucket = TokenBucket(size=2, per_second=0.5)
    bucket.take(100, 5)
    assert bucket.tokens(100) == -3
    assert bucket.has_token_at() == 108
    assert bucket.tokens(108) == 1


def test_what_was_earned_counts_in_place_of_the_time_if_it_is_more():
    bucket = TokenBucket(size=10, per_second=1)
    bucket.take(100, 10)
    assert [bucket.tokens(102, earned) for earned in (1, 3)] == [2, 3]
    bucket.take(102, earned=3)
    assert bucket.tokens(102) == 2


def test_it_survives_being_encoded():
    bucket = TokenBucket(size=2, per_second=1)
    bucket.take(100)
    assert msgspec.json.decode(msgspec.json.encode(bucket), type=TokenBucket).tokens(100.5) == 1.5
