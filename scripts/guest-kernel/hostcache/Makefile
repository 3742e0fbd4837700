# SPDX-License-Identifier: GPL-2.0
obj-y += changes.o file.o inode.o local_open.o owner.o write.o
