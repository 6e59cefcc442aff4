//! Tells the cloud from the firmware's strings, without sending anything.

use std::path::Path;

use super::read_trimmed;
use crate::settings::Provider;

pub fn firmware_cloud(root: &Path) -> Provider {
    let says = |file: &str| {
        read_trimmed(&root.join(file))
            .unwrap_or_default()
            .to_lowercase()
    };
    let dmi = |name: &str| says(&format!("sys/class/dmi/id/{name}"));
    if dmi("product_name") == "alibaba cloud ecs" {
        Provider::Alibaba
    } else if dmi("sys_vendor") == "amazon ec2"
        || dmi("board_asset_tag").starts_with("i-")
        || dmi("bios_version").ends_with("amazon")
        || says("sys/hypervisor/uuid").starts_with("ec2")
    {
        Provider::Aws
    } else {
        Provider::None
    }
}

#[test]
fn only_a_clouds_own_strings_name_it() {
    for (file, text, expected) in [
        ("sys/class/dmi/id/sys_vendor", "Amazon EC2\n", Provider::Aws),
        ("sys/hypervisor/uuid", "EC2e1916-9099", Provider::Aws),
        (
            "sys/class/dmi/id/product_name",
            "Alibaba Cloud ECS\n",
            Provider::Alibaba,
        ),
        (
            "sys/class/dmi/id/product_name",
            "Google Compute Engine",
            Provider::None,
        ),
    ] {
        assert_eq!(
            firmware_cloud(super::fixture(&[(file, text)]).path()),
            expected
        );
    }
}
