"""The four pages. Each gets the index and the rows that the filters let through."""

from veribench.utils.dashboard.fastest_page import fastest
from veribench.utils.dashboard.machines_page import machines
from veribench.utils.dashboard.slower_page import slower
from veribench.utils.dashboard.trust_page import trust

PAGES = {
    "fastest": ("What is fastest?", fastest),
    "slower": ("Did it get slower?", slower),
    "machines": ("Which machine?", machines),
    "trust": ("Can I trust this figure?", trust),
}
