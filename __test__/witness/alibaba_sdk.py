"""Makes calls with Alibaba Cloud's own SDKs: one JSON line in, one out. The argument is the stand-in's URL.

Arguments carry the SDKs' Python names, so the SDKs alone decide what goes on the wire.
"""

import json
import sys
from urllib.parse import urlsplit

ENDPOINT = urlsplit(sys.argv[1])
REGION = "cn-hangzhou"


def allow_only_the_stand_in(event, args):
    """Static keys keep the SDKs from asking a metadata service. This holds even if a release changes that."""
    if event in ("socket.connect", "socket.getaddrinfo"):
        address = args[1] if event == "socket.connect" else args
        if tuple(address[:2]) != ("127.0.0.1", ENDPOINT.port):
            raise RuntimeError(f"the SDK tried to reach {address[:2]}")


sys.addaudithook(allow_only_the_stand_in)

# Imported once the guard is up.
import alibabacloud_oss_v2 as oss
from alibabacloud_ecs20140526 import client as ecs_client, models as ecs_models
from alibabacloud_ess20220222 import client as ess_client, models as ess_models
from alibabacloud_tea_openapi.exceptions import AlibabaCloudException
from alibabacloud_tea_openapi.models import Config

RPC_SERVICES = {"ess": (ess_client, ess_models), "ecs": (ecs_client, ecs_models)}


def request_name(method):
    return method.title().replace("_", "") + "Request"


def call_rpc(service, method, arguments, key):
    client, models = RPC_SERVICES[service]
    config = Config(
        access_key_id=key["id"],
        access_key_secret=key["secret"],
        security_token=key.get("token"),
        endpoint=ENDPOINT.netloc,
        protocol="http",
        region_id=REGION,
    )
    if "tag" in arguments:
        tag_model = getattr(models, request_name(method) + "Tag")
        arguments["tag"] = [tag_model(**tag) for tag in arguments["tag"]]
    request = getattr(models, request_name(method))(**arguments)
    try:
        # The model drops every field that it does not know.
        return getattr(client.Client(config), method)(request).body.to_map()
    except AlibabaCloudException as error:
        return {"refused": error.code, "status": error.status_code}


def call_oss(method, arguments, key):
    config = oss.Config(
        region=REGION,
        endpoint=ENDPOINT.geturl(),
        use_path_style=True,
        retry_max_attempts=1,
        credentials_provider=oss.credentials.StaticCredentialsProvider(key["id"], key["secret"], key.get("token")),
    )
    request = getattr(oss, request_name(method))(**arguments)
    try:
        result = getattr(oss.Client(config), method)(request)
    except oss.exceptions.OperationError as wrapper:
        error = wrapper.unwrap()
        return {"refused": error.code, "status": error.status_code}
    if method == "get_object":
        return {"body": result.body.read().decode()}
    return {"versioned": result.version_id is not None}


for line in sys.stdin:
    call = json.loads(line)
    service, method = call["method"].split(".")
    if service == "oss":
        reply = call_oss(method, call["arguments"], call["key"])
    else:
        reply = call_rpc(service, method, call["arguments"], call["key"])
    print(json.dumps(reply), flush=True)
