"""Sets up and inspects an account in moto: moto_account.py URL (create ACTION... | targets | claims). Prints JSON.

`create` ends by turning on moto's signature and permission checks, so the others need the `inspector` keys it prints.
"""

import json
import sys
import urllib.request

import boto3

URL, COMMAND, *ARGUMENTS = sys.argv[1:]
GROUP = "web-fleet"
BUCKET = "claims"


def client(service):
    return boto3.client(service, endpoint_url=URL, region_name="us-east-1")


def require_signatures():
    request = urllib.request.Request(f"{URL}/moto-api/reset-auth", data=b"0", headers={"content-type": "text/plain"})
    urllib.request.urlopen(request).close()


def policy(**statement):
    return json.dumps({"Version": "2012-10-17", "Statement": [{"Effect": "Allow", **statement}]})


def create_role(name, actions):
    """Temporary credentials that allow only these actions. moto cannot match a group's ARN, so resources are open."""
    iam = client("iam")
    trust = policy(Principal={"Service": "ec2.amazonaws.com"}, Action="sts:AssumeRole")
    arn = iam.create_role(RoleName=name, AssumeRolePolicyDocument=trust)["Role"]["Arn"]
    iam.put_role_policy(RoleName=name, PolicyName=name, PolicyDocument=policy(Action=actions, Resource="*"))
    keys = client("sts").assume_role(RoleArn=arn, RoleSessionName="instance")["Credentials"]
    return {"Token": keys["SessionToken"], **{field: keys[field] for field in ["AccessKeyId", "SecretAccessKey"]}}


def create():
    ec2, scaling = client("ec2"), client("autoscaling")
    subnet = ec2.describe_subnets()["Subnets"][0]
    target_groups = client("elbv2").create_target_group(Name="web", Protocol="HTTP", Port=80, VpcId=subnet["VpcId"])
    image = ec2.describe_images()["Images"][0]["ImageId"]
    scaling.create_launch_configuration(LaunchConfigurationName="web", ImageId=image, InstanceType="m5.large")
    scaling.create_auto_scaling_group(
        AutoScalingGroupName=GROUP,
        LaunchConfigurationName="web",
        MinSize=2,
        MaxSize=2,
        VPCZoneIdentifier=subnet["SubnetId"],
        TargetGroupARNs=[target_groups["TargetGroups"][0]["TargetGroupArn"]],
    )
    for name, transition in [("pm2-launch", "LAUNCHING"), ("pm2-terminate", "TERMINATING")]:
        scaling.put_lifecycle_hook(
            AutoScalingGroupName=GROUP,
            LifecycleHookName=name,
            LifecycleTransition=f"autoscaling:EC2_INSTANCE_{transition}",
            HeartbeatTimeout=300,
        )
    client("s3").create_bucket(Bucket=BUCKET)
    members = scaling.describe_auto_scaling_instances()["AutoScalingInstances"]
    account = {
        "instanceIds": sorted(member["InstanceId"] for member in members),
        "role": create_role("web", ARGUMENTS),
        "inspector": create_role("inspector", ["*"]),
    }
    require_signatures()
    return account


def targets():
    balancing = client("elbv2")
    arn = balancing.describe_target_groups()["TargetGroups"][0]["TargetGroupArn"]
    described = balancing.describe_target_health(TargetGroupArn=arn)["TargetHealthDescriptions"]
    return sorted(target["Target"]["Id"] for target in described)


def claims():
    s3 = client("s3")
    keys = [entry["Key"] for entry in s3.list_objects_v2(Bucket=BUCKET).get("Contents", [])]
    return {key: json.load(s3.get_object(Bucket=BUCKET, Key=key)["Body"]) for key in keys}


print(json.dumps({"create": create, "targets": targets, "claims": claims}[COMMAND]()))
