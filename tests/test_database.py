import pytest

from cotbox_clinic.database import connect_database
from cotbox_clinic.errors import ClinicError


@pytest.mark.parametrize(
    "url",
    ["ann:an@s3cret@127.0.0.1/clinic", "ann:an@d/s3cret@127.0.0.1/clinic", "ann@127.0.0.1/clinic&sslpassword=s3cret"],
)
def test_malformed_url_error_omits_the_password(url):
    with pytest.raises(ClinicError, match="malformed") as raised:
        connect_database(f"postgresql://{url}")
    assert "s3cret" not in str(raised.value)
