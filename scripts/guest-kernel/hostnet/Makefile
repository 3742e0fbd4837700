# SPDX-License-Identifier: GPL-2.0
obj-y += attach.o loopback.o ports.o
