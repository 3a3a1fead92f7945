"""What a reload would do. The file is read and checked as for the real one, but no new port is bound."""

from functools import partial

from lbservice.base.text import plural
from lbservice.discovery.membership import Membership, Seed
from lbservice.reporting.previews import Preview, ReloadPreview
from lbservice.service.balancer import Balancer, fixed_at_start
from lbservice.service.rules import rules_of


async def preview_reload(balancer: Balancer) -> ReloadPreview:
    new, old = await balancer.read_file_again(), balancer.configuration
    previews = {}
    for name, pool in list(balancer.pools.items()):
        settings, clients = new.settings.pools.get(name), pool.factory.clients
        if settings is None:
            summary = f"It is removed, which closes {plural(clients, 'connection')} now."
            previews[name] = Preview(clients, 0.0 if clients else None, (), summary)
        elif (settings, new.credentials[name]) != (pool.settings, pool.credentials):
            rules, seed = rules_of(settings, new.interfaces or ()), Seed.of(settings, new.credentials[name])
            edit = partial(Membership.configure, seed=seed)
            previews[name] = await pool.control.preview_members(edit, rules=rules)
    sentences = [f"Pool {name}: {preview.summary}" for name, preview in previews.items()]
    for name, settings in new.settings.pools.items():
        running = old.settings.pools.get(name)
        if running is None or running.listen != settings.listen:
            sentences.append(
                f"Pool {name} will listen on {' '.join(map(str, settings.listen))}, if that can be bound."
            )
    if fixed := fixed_at_start(old.settings, new.settings):
        sentences.append(f"A change to {', '.join(fixed)} takes effect only after a restart.")
    changed = bool(sentences) or new.settings != old.settings
    idle = "No pool would change." if changed else "The settings are the same as those in force."
    return ReloadPreview(changed, " ".join(sentences or [idle]), previews)
