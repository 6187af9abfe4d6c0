"""Each publisher's tensor names and row orders, mapped to the ones that h3q runs."""
