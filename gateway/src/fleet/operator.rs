//! Carries out an operator's commands.

use std::net::SocketAddr;

use crate::{
    control::{Announce, Control, DrainRequest, Error, PendingDrain},
    drain::{Name, Order, Reason, Subject},
};

#[derive(Clone)]
pub struct Operator {
    control: Control,
}

impl Operator {
    pub fn alone(control: Control) -> Self {
        Self { control }
    }

    pub async fn drain(
        &self,
        subjects: Vec<Subject>,
        order: Order,
        by: String,
    ) -> Result<PendingDrain, Error> {
        self.control
            .drain(DrainRequest {
                subjects,
                order,
                by,
                announce: Announce::Yes,
            })
            .await
    }

    pub async fn resume(&self, subjects: Vec<Subject>) -> Result<(), Error> {
        self.control
            .resume(
                subjects,
                &[Reason::Operator, Reason::Fleet, Reason::ReadOnly],
            )
            .await
    }

    pub async fn join(&self, pool: Name, address: SocketAddr, weight: u32) -> Result<(), Error> {
        self.control.join(pool, address, weight).await
    }

    pub async fn leave(
        &self,
        pool: Name,
        address: SocketAddr,
        order: Order,
        by: String,
    ) -> Result<PendingDrain, Error> {
        self.control
            .leave(pool, address, order, by, Announce::Yes)
            .await
    }
}
