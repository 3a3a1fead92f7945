import base64

import yaml


def inline(path):
    return base64.b64encode(path.read_bytes()).decode()


def write_kubeconfig(path, server, ca, pem=None, token=None, **cluster):
    """As kubeadm writes a kubelet's: the CA inline, and one file as both certificate and key."""
    user = {"client-certificate": str(pem), "client-key": str(pem)} if pem else {}
    cluster = {key.replace("_", "-"): value for key, value in cluster.items()}
    cluster |= {"server": f"https://{server}", "certificate-authority-data": inline(ca)}
    document = {
        "apiVersion": "v1",
        "kind": "Config",
        "clusters": [{"name": "default-cluster", "cluster": cluster}],
        "users": [{"name": "default-auth", "user": user | ({"token": token} if token else {})}],
        "contexts": [
            {"name": "default-context", "context": {"cluster": "default-cluster", "user": "default-auth"}}
        ],
        "current-context": "default-context",
    }
    draft = path.with_suffix(".draft")
    draft.write_text(yaml.safe_dump(document))
    return draft.replace(path)
