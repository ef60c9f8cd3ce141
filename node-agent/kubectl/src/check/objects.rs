//! The objects that a check makes. All belong to one Job, so that they go even if the plugin is killed.

use std::time::Duration;

use serde_json::{Value, json};
use ulb_crds::pods::SERVER_ID_ANNOTATION;
use ulb_verbs::check::{ECHO_PORT, SERVER_ID_LENGTH};

use super::plan::{Balancer, HOSTNAME, Member, Role};
use crate::agents::{AgentPod, CONTAINER};
use crate::cli::Check;

/// The label whose value is the check's name.
pub const INSTANCE: &str = "app.kubernetes.io/instance";
const COMPONENT: &str = "app.kubernetes.io/component";
const NOBODY: u32 = 65532;

/// A Job that runs no pod. It fails at its deadline, and Kubernetes then deletes it with all that it owns.
pub fn owner(name: &str, lifetime: Duration) -> Value {
    json!({"apiVersion": "batch/v1", "kind": "Job", "metadata": {"name": name, "labels": labels(name)}, "spec": {
        "parallelism": 0,
        "activeDeadlineSeconds": lifetime.as_secs(),
        "ttlSecondsAfterFinished": 0,
        "template": {"spec": pod_spec(name, "none")},
    }})
}

pub fn pod_name(check: &str, role: Role, index: usize) -> String {
    format!("{check}-{}-{index}", component(role))
}

/// Its Service has the same name.
pub fn balancer_name(check: &str, index: usize) -> String {
    format!("{check}-{index}")
}

pub struct Objects {
    pub name: String,
    pub owner_uid: String,
    pub lifetime: Duration,
}

impl Objects {
    pub fn service(&self, index: usize) -> Value {
        let name = balancer_name(&self.name, index);
        json!({"apiVersion": "v1", "kind": "Service", "metadata": self.metadata(&name), "spec": {
            "clusterIP": "None",
            "ipFamilyPolicy": "PreferDualStack",
            "selector": {INSTANCE: self.name, backend_label(index): "true"},
            "ports": [{"name": "echo", "protocol": "UDP", "port": ECHO_PORT}],
        }})
    }

    /// A connection id chooses the pod, so the algorithm is just the one with the smaller table.
    pub fn balancer(&self, index: usize, flags: &Check, port: u16, ingress: Option<&[Member]>) -> Value {
        let name = balancer_name(&self.name, index);
        let mut spec = json!({
            "ports": [{"port": port, "backendPort": "echo"}],
            "backends": {"service": {"name": name}},
            "algorithm": "RoundRobin",
            "connectionId": {"dtls": {"length": SERVER_ID_LENGTH, "serverIdLength": SERVER_ID_LENGTH}},
            "replyPath": if flags.via_ingress { "ViaIngress" } else { "Direct" },
        });
        if flags.addresses.is_empty() {
            spec["addressesFrom"] = json!({"nodes": {}});
        } else {
            spec["addresses"] = json!(flags.addresses);
        }
        if let Some(mode) = flags.announce {
            spec["announce"] = json!({"mode": mode});
        }
        if let Some(nodes) = ingress {
            let values: Vec<_> = nodes.iter().map(|node| &node.hostname).collect();
            spec["ingressNodeSelector"] =
                json!({"matchExpressions": [{"key": HOSTNAME, "operator": "In", "values": values}]});
        }
        json!({"apiVersion": "ulb.dev/v1alpha1", "kind": "UdpBalancer", "metadata": self.metadata(&name), "spec": spec})
    }

    /// A sender pod runs the echo too, which keeps it alive. No Service selects it.
    pub fn pod(&self, role: Role, index: usize, agent: &AgentPod, balancers: &[Balancer]) -> Value {
        let name = pod_name(&self.name, role, index);
        let (mut metadata, mut spec) = (self.metadata(&name), pod_spec(&name, &agent.image));
        metadata["labels"][COMPONENT] = component(role).into();
        for (number, balancer) in balancers.iter().enumerate() {
            if role == Role::Echo && balancer.pods.contains(&index) {
                metadata["labels"][backend_label(number)] = "true".into();
            }
        }
        metadata["annotations"] = json!({SERVER_ID_ANNOTATION: index.to_string()});
        spec["nodeName"] = json!(agent.node);
        spec["imagePullSecrets"] = json!(agent.pull_secrets);
        spec["activeDeadlineSeconds"] = self.lifetime.as_secs().into();
        json!({"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec})
    }

    fn metadata(&self, name: &str) -> Value {
        let owner =
            json!({"apiVersion": "batch/v1", "kind": "Job", "name": self.name, "uid": self.owner_uid});
        json!({"name": name, "labels": labels(&self.name), "ownerReferences": [owner]})
    }
}

fn backend_label(balancer: usize) -> String {
    format!("ulb.dev/check-balancer-{balancer}")
}

fn component(role: Role) -> &'static str {
    match role {
        Role::Echo => "echo",
        Role::Sender => "sender",
    }
}

fn labels(name: &str) -> Value {
    json!({"app.kubernetes.io/name": "ulb-check", INSTANCE: name})
}

/// It meets Pod Security's `restricted` level, and has the limits that a ResourceQuota may demand.
fn pod_spec(name: &str, image: &str) -> Value {
    json!({
        "restartPolicy": "OnFailure",
        "terminationGracePeriodSeconds": 0,
        "automountServiceAccountToken": false,
        "enableServiceLinks": false,
        "tolerations": [{"operator": "Exists"}],
        "securityContext": {"runAsNonRoot": true, "runAsUser": NOBODY, "seccompProfile": {"type": "RuntimeDefault"}},
        "containers": [{
            "name": CONTAINER,
            "image": image,
            "imagePullPolicy": "IfNotPresent",
            "command": ["/ulb-agent", "check-echo", name],
            "readinessProbe": {"tcpSocket": {"port": ECHO_PORT}, "periodSeconds": 1, "failureThreshold": 30},
            "resources": {"requests": {"cpu": "10m", "memory": "16Mi"}, "limits": {"cpu": "500m", "memory": "64Mi"}},
            "securityContext": {
                "allowPrivilegeEscalation": false,
                "readOnlyRootFilesystem": true,
                "capabilities": {"drop": ["ALL"]},
            },
            "terminationMessagePolicy": "FallbackToLogsOnError",
        }],
    })
}
